"""`make counts`: what a GPU would be asked to do, counted without one."""
