"""What commit e04683c measured on one H100 (80 GB, HBM3), with torch 2.11, Triton 3.6 and dummy weights.

Each figure is one run. None stands for one that was not measured.
"""

# Microseconds with a cold cache, by format, outputs and inputs.
PRODUCT_ROWS = 1, 16, 64, 256, 2048
PRODUCTS = {
    ("bfloat16", 28672, 4096): (83, 84, 88, 103, 629),
    ("q4_k", 28672, 4096): (146, 147, 141, 463, 3224),
    ("q6_k", 4096, 14336): (77, 78, 105, 227, 1664),
    ("int8", 28672, 4096): (46, 48, 92, 272, 1952),
    ("fp8", 28672, 4096): (56, 54, 51, 105, 610),
    ("fp8", 4096, 14336): (31, 34, 38, 83, 326),
}

# Microseconds for a layer of the 8B, by requests, the rows of each, and its length with those rows.
ATTENTION = {
    (1, 2048, 2048): 148,
    (1, 2048, 8192): 690,
    (1, 2048, 32768): 2712,
    (1, 1, 60000): 108,
    (1, 16, 60000): 108,
    (1, 32, 60000): 148,
    (1, 64, 60000): 280,
    (1, 1, 512): 13,
    (32, 1, 512): 38,
    (128, 1, 512): 107,
    (32, 1, 4096): 213,
}

# Milliseconds of `ModelRunner.time_pass`, by model and quantization.
PASS_ROWS = 1, 16, 32, 64, 128, 256, 512, 1024
PASSES = {
    ("8B", "none"): (6.56, 7.08, 7.22, 7.63, 8.66, 11.25, 17.84, 29.44),
    ("8B", "fp8"): (5.02, 5.46, 5.44, 6.08, 7.46, 13.47, 20.87, 30.13),
    ("8B", "int8"): (4.59, 5.10, 7.77, 8.32, 14.27, 22.36, 38.80, 65.81),
    ("8B", "int4"): (12.06, 12.48, 12.18, 12.62, 21.07, 36.75, 65.31, 121.4),
    ("32B", "fp8"): (15.22, 16.61, 17.83, 19.78, 25.42, 44.99, 60.59, 109.8),
    ("0.6B", "none"): (1.78, 1.92, 2.14, 2.29, 2.61, 3.43, 5.28, None),
    ("0.6B", "int8"): (1.76, 1.87, 2.40, 2.66, 3.50, 5.56, 8.68, None),
}

# Tokens/s with no drafter, by model and quantization, and then by requests and the tokens of each prompt.
DECODE = {
    ("8B", "none"): {(1, 512): 146, (32, 512): 3746},
    ("8B", "fp8"): {(1, 512): 187, (32, 512): 4668},
    ("8B", "int8"): {(1, 512): 205, (32, 128): 3890},
    ("8B", "int4"): {(1, 512): 81},
    ("32B", "fp8"): {(1, 512): 64, (32, 128): 1752},
}

# Tokens/s, by model and quantization, and then by the prompt's tokens.
PREFILL = {
    ("8B", "none"): {2048: 37200, 20000: 25300, 60000: 14900},
    ("8B", "fp8"): {2048: 40200},
    ("8B", "int8"): {2048: 17200},
    ("32B", "fp8"): {2048: 10100},
}

# Milliseconds in a round of the 8B with a head and one request. The whole round took from 10.8 to 11.6.
HEAD_ROUND = {"whole": 11.2, "host": 6.0}

# Speed over no drafter, by setup and draft mode, and then by requests. Drafts were made up, on the host's time.
# The remote drafter was a real process over a modelled H200.
SPEEDUPS = {
    ("8B-head", None): {1: 3.2, 8: 2.7, 32: 2.0, 128: 1.38},
    ("32B-fp8-remote", "hybrid"): {32: 1.87, 64: 1.35, 128: 1.14},
    ("32B-fp8-remote", "ordinary"): {32: 1.72, 64: 1.28, 128: 1.09},
    ("32B-fp8-remote", "parallel"): {32: 1.91, 64: 1.33, 128: 1.12},
    ("32B-fp8-local", None): {32: 1.29, 64: 1.18, 128: 0.94},
}

# Tokens/s of the 8B with a head, by requests and the tokens of each prompt.
LONG_DRIFT = 0.05
LONG_CONTENDERS = "plain", "full", "partial", "deferred"
LONG = {
    (1, 10000): (125, 387, 338, None),
    (1, 30000): (110, 352, 333, None),
    (1, 60000): (92, 274, 308, 264),
    (6, 60000): (237, 558, 670, 680),
}
LONG_OFFLOADED = {(1, 60000): (6, 18, 101, 137)}  # with no drift
