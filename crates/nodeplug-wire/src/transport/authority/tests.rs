use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::frames::Rewriter;
use super::hpack::{Malformed, Transcoder};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const LOCAL: &[u8] = b"\x01\x09localhost";
/// `www.example.com` in Huffman code, 15 bytes once decoded.
const HUFFMAN_HOST: &[u8] = b"\x8c\xf1\xe3\xc2\xe5\xf2\x3a\x6b\xa0\xab\x90\xf4\xff";

fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    [
        &(payload.len() as u32).to_be_bytes()[1..],
        &[kind, flags, 0, 0, 0, 1],
        payload,
    ]
    .concat()
}

fn rewrite(frames: &[u8], read_size: usize) -> Result<Vec<u8>, Malformed> {
    let mut rewriter = Rewriter::new("localhost");
    [PREFACE, frames]
        .concat()
        .chunks(read_size)
        .try_for_each(|chunk| rewriter.feed(chunk))?;
    Ok(rewriter
        .take_output(usize::MAX)
        .skip(PREFACE.len())
        .collect())
}

#[test]
fn every_form_of_authority_becomes_localhost() {
    let forms: [&[u8]; 7] = [
        b"\x41\x07/a.sock",
        b"\x01\x05%2Fab",
        b"\x11\x00",
        b"\x81",
        b"\x40\x0a:authority\x02/a",
        b"\x40\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f\x02/a",
        &[b"\x41", HUFFMAN_HOST].concat(),
    ];
    for form in forms {
        assert_eq!(
            Transcoder::new("localhost").transcode(form).unwrap(),
            LOCAL,
            "{form:?}"
        );
    }
}

#[test]
fn a_long_authority_has_a_long_length() {
    for (length, start) in [
        (126, &b"\x01\x7e"[..]),
        (127, b"\x01\x7f\x00"),
        (300, b"\x01\x7f\xad\x01"),
    ] {
        let value = "a".repeat(length);
        assert_eq!(
            Transcoder::new(&value).transcode(b"\x81").unwrap(),
            [start, value.as_bytes()].concat()
        );
    }
}

#[test]
fn later_blocks_may_refer_to_earlier_ones() {
    let mut transcoder = Transcoder::new("localhost");
    transcoder.transcode(b"\x41\x02/a\x5f\x04grpc").unwrap();
    assert_eq!(
        transcoder.transcode(b"\xbe\xbf").unwrap(),
        [b"\x0f\x10\x04grpc", LOCAL].concat()
    );
    assert_eq!(
        transcoder.transcode(b"\x0f\x30\x02/b").unwrap(),
        LOCAL,
        "a name by dynamic index"
    );
}

#[test]
fn eviction_counts_decoded_lengths() {
    // The entry takes 10 + 15 + 32 = 57 bytes, and the table gets 31 + `extra`.
    let refer_back = |extra: u8| {
        Transcoder::new("localhost")
            .transcode(&[&[0x3f, extra, 0x41], HUFFMAN_HOST, b"\xbe"].concat())
    };
    assert_eq!(refer_back(26).unwrap(), LOCAL.repeat(2));
    assert!(refer_back(25).is_err());
}

#[test]
fn padding_priority_and_continuation_survive_any_split() {
    let data = frame(0, 1, b"\x41\x02/a");
    let input = [
        frame(1, 0x29, b"\x02PRIOR\x83\x41\x07/a.\0\0"),
        frame(9, 4, b"sock"),
        data.clone(),
    ]
    .concat();
    let expected = [frame(1, 5, &[b"\x83", LOCAL].concat()), data].concat();
    for read_size in 1..input.len() {
        assert_eq!(rewrite(&input, read_size).unwrap(), expected);
    }
}

#[test]
fn a_block_that_grows_is_split_into_frames() {
    let output = rewrite(&frame(1, 4, &[0x81; 2000]), 4096).unwrap();
    let fields = LOCAL.repeat(2000);
    assert_eq!(
        output,
        [
            frame(1, 0, &fields[..16_384]),
            frame(9, 4, &fields[16_384..])
        ]
        .concat()
    );
}

#[test]
fn blocks_are_bounded_coming_in_and_going_out() {
    let endless = [frame(1, 0, b""), frame(9, 0, &[0x83; 16_000]).repeat(5)].concat();
    assert_eq!(rewrite(&endless, 4096), Err(Malformed::TOO_LARGE));
    assert_eq!(
        rewrite(&frame(1, 4, &[0x81; 16_000]), 4096),
        Err(Malformed::TOO_LARGE)
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_result_does_not_depend_on_how_reads_are_split(flags: u8, payload: Vec<u8>, read_size in 1_usize..40) {
        let input = frame(1, flags, &payload);
        prop_assert_eq!(rewrite(&input, read_size), rewrite(&input, usize::MAX));
    }
}
