//! Erlang's `phash2([Key, Body])` on two binaries, which faxe uses as its correlation id.

const GOLDEN_RATIO: u32 = 0x9e37_79b9;
/// What Erlang gives the end of a list when nothing has been mixed in.
const EMPTY_LIST: u32 = 3_468_870_702;

pub fn phash2(key: &[u8], body: &[u8]) -> u32 {
    let hash = [key, body].into_iter().fold(0u32, |hash, binary| {
        let seed = GOLDEN_RATIO.wrapping_mul(13).wrapping_add(hash);
        if binary.is_empty() { seed } else { lookup2(binary, seed) }
    });
    let twice = GOLDEN_RATIO.wrapping_mul(2);
    let hash = if hash == 0 { EMPTY_LIST } else { mix([twice + 2, twice, hash])[2] };
    hash & ((1 << 27) - 1)
}

/// Bob Jenkins' hash of 1996.
fn lookup2(data: &[u8], seed: u32) -> u32 {
    let absorb = |state: [u32; 3], block: &[u8; 12]| {
        let words = block.as_chunks::<4>().0;
        mix([0, 1, 2].map(|at| state[at].wrapping_add(u32::from_le_bytes(words[at]))))
    };
    let (blocks, rest) = data.as_chunks::<12>();
    let mut state = blocks.iter().fold([GOLDEN_RATIO, GOLDEN_RATIO, seed], absorb);
    state[2] = state[2].wrapping_add(data.len() as u32);
    // The low byte of the third word is left to the length.
    let mut last = [0; 12];
    for (at, byte) in rest.iter().enumerate() {
        last[at + at / 8] = *byte;
    }
    absorb(state, &last)[2]
}

fn mix([mut a, mut b, mut c]: [u32; 3]) -> [u32; 3] {
    for (first, second, third) in [(13, 8, 13), (12, 16, 5), (3, 10, 15)] {
        a = a.wrapping_sub(b).wrapping_sub(c) ^ (c >> first);
        b = b.wrapping_sub(c).wrapping_sub(a) ^ (a << second);
        c = c.wrapping_sub(a).wrapping_sub(b) ^ (b >> third);
    }
    [a, b, c]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_erlang() {
        let unhex = |hex: &str| -> Vec<u8> {
            (0..hex.len())
                .step_by(2)
                .map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap())
                .collect()
        };
        let rows: Vec<_> =
            include_str!("../../tests/fixtures/phash2.tsv").lines().skip(1).collect();
        assert!(rows.len() > 30);
        for row in rows {
            let [key, body, expected] = row.split('\t').collect::<Vec<_>>()[..] else {
                panic!("{row}")
            };
            assert_eq!(phash2(&unhex(key), &unhex(body)).to_string(), expected, "{row}");
        }
    }
}
