"""The published findings, declared as studies. Declaring, judging and reporting them needs no torch."""
