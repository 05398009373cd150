from .fake import FakeCluster as FakeCluster, FakeJob as FakeJob
