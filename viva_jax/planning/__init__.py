"""The memory and the time that compressed weights will take, before they exist."""
