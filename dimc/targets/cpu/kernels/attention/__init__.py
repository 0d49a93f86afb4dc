"""The attention kernels: for many queries, for one at a time, and over paged caches."""
