"""What both WebSocket protocols share: text comes in fragments, and is spoken in one voice."""
