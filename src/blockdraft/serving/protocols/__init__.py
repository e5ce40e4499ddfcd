"""Each API's requests, read into a `Task`, and its way of writing the answers."""
