"""The cloud's bill, from a FOCUS export or an AWS Cost and Usage Report."""
