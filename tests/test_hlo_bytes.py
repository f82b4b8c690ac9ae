"""The byte counts behind `make bench-h100`, on a module small enough to count by hand."""

from benchmarks import hlo

MODULE = """
%layer (stack: s4[4,8,16], i: s32[]) -> f32[8,16] {
  %stack = s4[4,8,16]{2,1,0:E(4)} parameter(0)
  %i = s32[] parameter(1)
  %slice = s4[1,8,16]{2,1,0:E(4)} dynamic-slice(%stack, %i, %i, %i), dynamic_slice_sizes={1,8,16}
  ROOT %floats = f32[1,8,16]{2,1,0} convert(%slice)
}

%write (cache: bf16[100,8], row: bf16[1,8], i: s32[]) -> bf16[100,8] {
  %cache = bf16[100,8]{1,0} parameter(0)
  %row = bf16[1,8]{1,0} parameter(1)
  %i = s32[] parameter(2)
  ROOT %new = bf16[100,8]{1,0} dynamic-update-slice(%cache, %row, %i, %i)
}

%body (carry: (s32[], s4[4,8,16])) -> (s32[], s4[4,8,16]) {
  %carry = (s32[], s4[4,8,16]{2,1,0:E(4)}) parameter(0)
  %i = s32[] get-tuple-element(%carry), index=0
  %stack = s4[4,8,16]{2,1,0:E(4)} get-tuple-element(%carry), index=1
  %read = f32[1,8,16]{2,1,0} fusion(%stack, %i), kind=kLoop, calls=%layer
  ROOT %next = (s32[], s4[4,8,16]{2,1,0:E(4)}) tuple(%i, %stack)
}

ENTRY %main (carry: (s32[], s4[4,8,16]), cache: bf16[100,8], row: bf16[1,8], i: s32[]) -> bf16[100,8] {
  %carry = (s32[], s4[4,8,16]{2,1,0:E(4)}) parameter(0)
  %cache = bf16[100,8]{1,0} parameter(1)
  %row = bf16[1,8]{1,0} parameter(2)
  %i = s32[] parameter(3)
  %loop = (s32[], s4[4,8,16]) while(%carry), body=%body, backend_config={"known_trip_count":{"n":"4"}}
  %gemm = (bf16[1,100]{1,0}, s8[4096]{0}) custom-call(%row, %cache), custom_call_target="__cublas$gemm"
  ROOT %written = bf16[100,8]{1,0} fusion(%cache, %row, %i), kind=kLoop, calls=%write
}
"""


def test_slices_loops_workspaces_and_updates_in_place():
    found = [(launch.instruction.name, launch.bytes_moved, launch.runs) for launch in hlo.launches(MODULE)]
    assert found == [("%read", 64 + 4 + 512, 4), ("%gemm", 16 + 1600 + 200, 1), ("%written", 16 + 4 + 16, 1)]
