"""Watch an eager pass: the attributes, memory, operators and generators that it uses."""
