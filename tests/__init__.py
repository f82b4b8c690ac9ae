"""The tests. This is a package so that any of them can write `from tests import oracle`."""
