"""One file for each command that talks to a stack or starts one."""
