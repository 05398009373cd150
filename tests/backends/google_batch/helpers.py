from gridjobs import JobSpec


def job(command=None, batch=None, **fields):
    return JobSpec(command=command, options={"google_batch": batch} if batch else None, **fields)
