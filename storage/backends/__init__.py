"""The places where a store's bytes can live, and the protocol that they share."""
