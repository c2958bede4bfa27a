"""Study reports as terminal text, documents and figures."""
