# What a step costs the host, on one rank and as one of eight.
bench: {tables: [host], seconds: 0.1}
