//! Tests the rewriting of header blocks, using byte string literals.
//!
//! The fields in these tests start with the following bytes:
//!
//! | Byte | Meaning |
//! | --- | --- |
//! | `81`, `83` | The static entries `:authority` and `:method: POST` |
//! | `be`, `bf` | The newest dynamic entry, and the one before it |
//! | `41`, `5f` | A value for `:authority` or `content-type`, added to the dynamic table |
//! | `40` | A name and a value, added to the dynamic table |
//! | `01`, `11` | A value for `:authority`, not added to the table |
//! | `0f n` | A value for the name at index 15 + n, not added to the table |
//! | `3f n` | The dynamic table's capacity becomes 31 + n |

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::frames::Rewriter;
use super::hpack::Transcoder;
use super::malformed::RewriteError;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

const DATA: u8 = 0x00;
const HEADERS: u8 = 0x01;
const CONTINUATION: u8 = 0x09;

const NO_FLAGS: u8 = 0x00;
const END_STREAM: u8 = 0x01;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;

/// The field `:authority: localhost`, as the transcoder writes it.
const LOCALHOST: &[u8] = b"\x01\x09localhost";
/// The Huffman-coded string `www.example.com`, whose decoded length is 15 bytes.
const HUFFMAN_HOST: &[u8] = b"\x8c\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff";

/// Encodes a frame on stream 1.
fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    let [_, high, middle, low] = (payload.len() as u32).to_be_bytes();
    [&[high, middle, low, kind, flags, 0, 0, 0, 1], payload].concat()
}

/// Returns what a server reads after the preface, when the client's bytes arrive in chunks of
/// `read_size`.
fn rewrite(frames: &[u8], read_size: usize) -> Result<Vec<u8>, RewriteError> {
    let mut rewriter = Rewriter::new("localhost");
    for chunk in [PREFACE, frames].concat().chunks(read_size) {
        rewriter.feed(chunk)?;
    }
    let output = rewriter.take_output(usize::MAX);
    Ok(output.skip(PREFACE.len()).collect())
}

/// Transcodes the first block of a connection.
fn transcode(block: &[u8]) -> Result<Vec<u8>, RewriteError> {
    Transcoder::new("localhost").transcode(block)
}

/// Returns a transcoder whose dynamic table contains `:authority: /a` and a newer entry,
/// `content-type: grpc`.
fn transcoder_with_two_entries() -> Transcoder {
    let mut transcoder = Transcoder::new("localhost");
    transcoder.transcode(b"\x41\x02/a\x5f\x04grpc").unwrap();
    transcoder
}

#[test]
fn every_form_of_authority_becomes_localhost() {
    let forms: [&[u8]; 7] = [
        b"\x41\x07/a.sock",
        b"\x01\x05%2Fab",
        b"\x11\x00",
        b"\x81",
        b"\x40\x0a:authority\x02/a",
        // In the next form the name is Huffman-coded. In the last form the value is.
        b"\x40\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f\x02/a",
        &[b"\x41", HUFFMAN_HOST].concat(),
    ];
    for form in forms {
        assert_eq!(transcode(form).unwrap(), LOCALHOST, "{form:?}");
    }
}

#[test]
fn the_length_of_a_long_authority_takes_several_bytes() {
    let cases: [(usize, &[u8]); 3] = [
        (126, b"\x01\x7e"),
        (127, b"\x01\x7f\x00"),
        (300, b"\x01\x7f\xad\x01"),
    ];
    for (length, start) in cases {
        let authority = "a".repeat(length);
        let output = Transcoder::new(&authority).transcode(b"\x81").unwrap();
        assert_eq!(output, [start, authority.as_bytes()].concat());
    }
}

#[test]
fn a_field_from_an_earlier_block_is_written_as_a_literal() {
    let output = transcoder_with_two_entries().transcode(b"\xbe\xbf");
    assert_eq!(output.unwrap(), [b"\x0f\x10\x04grpc", LOCALHOST].concat());
}

#[test]
fn an_authority_is_replaced_if_its_name_is_indexed_in_the_dynamic_table() {
    let output = transcoder_with_two_entries().transcode(b"\x0f\x30\x02/b");
    assert_eq!(output.unwrap(), LOCALHOST);
}

#[test]
fn eviction_counts_decoded_lengths() {
    // Sets the capacity, adds an entry of 10 + 15 + 32 = 57 bytes, and refers to it.
    let block = |capacity: u8| [&[0x3f, capacity - 31, 0x41], HUFFMAN_HOST, b"\xbe"].concat();
    assert_eq!(transcode(&block(57)).unwrap(), LOCALHOST.repeat(2));
    assert_eq!(transcode(&block(56)), Err(RewriteError::BadIndex));
}

#[test]
fn padding_priority_and_continuation_are_handled_at_any_read_size() {
    let data = frame(DATA, END_STREAM, b"\x41\x02/a");
    let flags = END_STREAM | PADDED | PRIORITY;
    let input = [
        frame(HEADERS, flags, b"\x02PRIOR\x83\x41\x07/a.\0\0"),
        frame(CONTINUATION, END_HEADERS, b"sock"),
        data.clone(),
    ]
    .concat();

    let fields = [b"\x83", LOCALHOST].concat();
    let expected = [frame(HEADERS, END_STREAM | END_HEADERS, &fields), data].concat();
    for read_size in 1..input.len() {
        assert_eq!(rewrite(&input, read_size).unwrap(), expected);
    }
}

#[test]
fn a_block_that_exceeds_one_frame_after_rewriting_is_split() {
    let input = frame(HEADERS, END_HEADERS, &[0x81; 2000]);

    let fields = LOCALHOST.repeat(2000);
    let expected = [
        frame(HEADERS, NO_FLAGS, &fields[..16_384]),
        frame(CONTINUATION, END_HEADERS, &fields[16_384..]),
    ];
    assert_eq!(rewrite(&input, 4096).unwrap(), expected.concat());
}

#[test]
fn a_block_that_never_ends_is_rejected() {
    let input = [
        frame(HEADERS, NO_FLAGS, b""),
        frame(CONTINUATION, NO_FLAGS, &[0x83; 16_000]).repeat(5),
    ];
    assert_eq!(
        rewrite(&input.concat(), 4096),
        Err(RewriteError::BlockTooLarge)
    );
}

#[test]
fn a_block_that_exceeds_the_limit_after_rewriting_is_rejected() {
    let input = frame(HEADERS, END_HEADERS, &[0x81; 16_000]);
    assert_eq!(rewrite(&input, 4096), Err(RewriteError::BlockTooLarge));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn the_result_does_not_depend_on_how_reads_are_split(
        flags: u8,
        payload: Vec<u8>,
        read_size in 1_usize..40,
    ) {
        let input = frame(HEADERS, flags, &payload);
        prop_assert_eq!(rewrite(&input, read_size), rewrite(&input, usize::MAX));
    }
}
