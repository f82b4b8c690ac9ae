"""GPTQ (Frantar et al., 2022), which rounds each weight so that its layer's result changes least."""
