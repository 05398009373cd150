"""What a release without the seal sent, as far as its output goes."""


def unsealed_script(job, stage=None):
    """Stands in for `job_script`, for a spec with a shell line."""
    return f"""#!/bin/sh
GRID_RESULT=$(mktemp); export GRID_RESULT
({job.spec.command}); code=$?
if [ -s "$GRID_RESULT" ]; then
  echo "[gridjobs result 1] $(cat "$GRID_RESULT")"; echo "[gridjobs result 1 end] $(wc -c <"$GRID_RESULT")"
fi
rm "$GRID_RESULT"; exit $code
"""
