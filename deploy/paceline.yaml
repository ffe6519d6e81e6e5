# Each key is a flag of `paceline serve`. Give the API key in the environment, as PACELINE_API_KEY.
model: HuggingFaceTB/SmolLM3-3B
quantization: int8
host: 127.0.0.1
port: 8000
log-format: json
