"""Tool calls as text: the formats that models write, and telling a model of its tools."""
