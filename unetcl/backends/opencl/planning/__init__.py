"""From a graph to a plan of launches. Nothing here needs a device."""
