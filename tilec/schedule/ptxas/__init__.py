"""What tilec does only because of how nvcc and ptxas treat wgmma. Each file names the versions that need it.

One more needs the lowered code, and is `backends/lane_reads.py`.
"""
