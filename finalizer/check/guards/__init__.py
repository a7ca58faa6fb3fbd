"""Makes sure that both sides of each guard ran, and gave the reference's answer."""
