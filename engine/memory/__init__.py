"""The compute device, the slow tiers behind it, and the meters."""
