"""A worker's life: its device, its server, its watchdog, and the back end that it runs."""
