//! `hog MIB [ROUNDS]`, for Linux guests: takes so much memory, and in each round writes all of it
//! anew and checks it.

use std::process::ExitCode;

const WORDS_PER_MIB: usize = 1 << 17;

fn main() -> ExitCode {
    let mut numbers = std::env::args().skip(1).map(|word| word.parse::<usize>().ok());
    let (Some(Some(mib)), Some(rounds)) = (numbers.next(), numbers.next().unwrap_or(Some(1)))
    else {
        eprintln!("usage: hog MIB [ROUNDS]");
        return ExitCode::from(2);
    };
    let mut pieces = Vec::new();
    for round in 1..=rounds {
        let contents = |piece: usize| {
            let first = round << 48 | (piece * WORDS_PER_MIB);
            (first..first + WORDS_PER_MIB).map(|word| word.wrapping_mul(0x9e37_79b9_7f4a_7c15))
        };
        // Piece by piece, as programs grow: Linux refuses one request for more than it has.
        for piece in 0..mib {
            if piece == pieces.len() {
                pieces.push(vec![0; WORDS_PER_MIB]);
            }
            pieces[piece].iter_mut().zip(contents(piece)).for_each(|(word, value)| *word = value);
        }
        let is_right = |piece: &usize| {
            std::hint::black_box(&pieces[*piece]).iter().copied().eq(contents(*piece))
        };
        if let Some(piece) = (0..mib).find(|piece| !is_right(piece)) {
            println!("WRONG in MiB {piece}");
            return ExitCode::FAILURE;
        }
        println!("verified");
    }
    ExitCode::SUCCESS
}
