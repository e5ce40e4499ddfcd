"""Writing a drafter in the formats that other engines load."""
