"""Devices, programs, buffers and transfers: everything that calls the driver."""
