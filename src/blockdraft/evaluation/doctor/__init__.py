"""Finding out, by experiment, why a drafter does not make its model faster."""
