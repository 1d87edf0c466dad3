"""What other libraries' modules need before they can be captured."""
