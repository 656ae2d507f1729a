"""What happens to a request whose worker fails: it is tried again, or given up."""
