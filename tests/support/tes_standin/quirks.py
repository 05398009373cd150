from dataclasses import dataclass


@dataclass(frozen=True)
class Quirks:
    """The defaults follow the specification. The rest is what Funnel's source shows, or what nobody has confirmed."""

    prefixes: tuple = ("/ga4gh/tes/v1",)
    camel_case: bool = False  # accepted in a new task
    print_unset: bool = False  # "" and null for unset fields, and exit_code 0 while an executor runs
    nanoseconds: bool = False  # times have nine digits and the server's offset
    guess_view: bool = False  # FULL without system logs is cut to BASIC; MINIMAL with a tag filter gives BASIC
    bare_lists: bool = False  # a list is cut to MINIMAL, as when its first task looks so
    newest_first: bool = False
    page_cap: int = 2047
    reply_bytes: int | None = None  # a larger list is answered with 500
    token_on_full_page: bool = False
    ignored_filters: tuple = ()  # among state, name_prefix and tag_key
    drops_tags: bool = False
    minimal_lists_fail: bool = False
    list_delay: float = 0
    dashboard: bool = False  # any other path, and a request that prefers HTML, gets a page
    tail_bytes: int | None = None
    drops_bad_tails: bool = False  # a stream's tail that is not UTF-8 leaves the previous one in place
    keeps_output: bool = True
    output_delay: float = 0  # between an executor's start and its output
    cancel_at_once: bool = False  # no CANCELING
    cancel_errs: bool = False  # cancels, and answers 500
    cancel_ended_errs: bool = False
    one_word_by_shell: bool = False
    empties_stdin: bool = False
    ignored_error_fails: bool = False
    upload_after_error: bool = False  # and an output that the failed executor never wrote makes it SYSTEM_ERROR
    pair_logs: bool = False  # system logs are key='value' pairs
    reason_delay: float = 0  # between SYSTEM_ERROR and its system log
    own_tasks_only: bool = False  # others' tasks are left out of lists, and GET answers 500
    schedule_chunk: int | None = None  # only this many of the oldest queued tasks are tried
    has_nodes: bool = False


STRICT = Quirks()
FUNNEL = Quirks(
    prefixes=("/ga4gh/tes/v1", "/v1", ""),
    camel_case=True,
    print_unset=True,
    nanoseconds=True,
    guess_view=True,
    newest_first=True,
    page_cap=2048,
    reply_bytes=4 * 2**20,
    token_on_full_page=True,
    dashboard=True,
    tail_bytes=10_000,
    drops_bad_tails=True,
    cancel_at_once=True,
    one_word_by_shell=True,
    empties_stdin=True,
    ignored_error_fails=True,
    upload_after_error=True,
    pair_logs=True,
    schedule_chunk=10,
    has_nodes=True,
)
