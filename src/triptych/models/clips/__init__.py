"""What a family must say of videos and sounds. Its own answers are in `families/clips`."""
