"""`sidelong bench`: a module for each operation, and the measurements that they share."""
