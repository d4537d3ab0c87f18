"""From folders and archives to pixels."""
