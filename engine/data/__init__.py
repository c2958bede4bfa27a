"""Episode datasets: readers, collection, preprocessing, and sampling of training sequences."""
