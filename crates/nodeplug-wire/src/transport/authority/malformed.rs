//! The error for client input that cannot be rewritten.

/// The client has violated the HTTP/2 protocol or exceeded a size limit. Its connection is closed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum RewriteError {
    #[error("malformed HTTP/2: a header block is larger than 64 KiB")]
    BlockTooLarge,
    #[error("malformed HTTP/2: another frame interrupts a header block")]
    BlockInterrupted,
    #[error("malformed HTTP/2: a HEADERS frame is shorter than its padding")]
    BadPadding,
    #[error("malformed HTTP/2: the header table is larger than 64 KiB")]
    TableTooLarge,
    #[error("malformed HTTP/2: a header index is out of range")]
    BadIndex,
    #[error("malformed HTTP/2: a header field is truncated")]
    FieldTruncated,
    #[error("malformed HTTP/2: an integer in a header is too long")]
    IntegerTooLong,
}
