"""`triptych convert`: a batch of pages, whose answers are put together as Markdown files."""
