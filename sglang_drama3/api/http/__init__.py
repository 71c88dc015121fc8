"""What any route needs of HTTP: the gate, bodies, connections, replies and errors."""
