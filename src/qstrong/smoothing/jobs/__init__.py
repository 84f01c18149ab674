"""Certification jobs: streamed inputs, resumable output files, and several processes.

`job` runs one for `Smoothed`. It reads rows from `sources`, and `certificate_log` writes each result to a `journal`
and then to the user's file. `certificate_file` and `work_queue` also serve the job of a saved model.
"""
