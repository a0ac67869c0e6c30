"""The records that Nimbus, supervisors and workers share, and the store that keeps them."""
