"""What a request says, and what it means: its fields, defaults, text and voices."""
