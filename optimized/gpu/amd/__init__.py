"""The rungs for AMD's matrix instructions."""
