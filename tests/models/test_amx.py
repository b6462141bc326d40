"""On a processor with AMX, every test of a quantised model also depends on this."""

from backends.llamacpp.amx import is_miscompiled


def test_only_a_library_that_an_old_gcc_built_is_miscompiled():
    assert is_miscompiled(b"\0GCC: (Debian 12.2.0-14+deb12u1) 12.2.0\0")
    assert not is_miscompiled(b"\0GCC: (GNU) 14.2.1 20250110 (Red Hat 14.2.1-7)\0")
