//! Reads a server's message whose options are in several places (RFC 2132's overload, and RFC 3396).

use std::ops::Range;

use dhcproto::Decodable;
use dhcproto::v4::Message;

const SERVER_NAME: Range<usize> = 44..108;
const FILE_NAME: Range<usize> = 108..236;
const OPTIONS: usize = 240;
const PAD: u8 = 0;
const OVERLOAD: u8 = 52;
const END: u8 = 255;

/// The decoder reads only the field for options, and joins only the parts of an option that follow each other.
pub fn decode(payload: &[u8]) -> Option<Message> {
    let (header, field) = payload.split_at_checked(OPTIONS)?;
    let mut options = Vec::new();
    gather(field, &mut options);
    let overload = options.iter().find(|(code, _)| *code == OVERLOAD).and_then(|(_, value)| value.first().copied());
    for (bit, place) in [(1, FILE_NAME), (2, SERVER_NAME)] {
        if overload.is_some_and(|fields| fields & bit != 0) {
            gather(&header[place], &mut options);
        }
    }
    let mut whole = header.to_vec();
    for (code, value) in options {
        for part in value.chunks(u8::MAX.into()) {
            whole.extend([code, part.len() as u8].iter().chain(part));
        }
    }
    whole.push(END);
    Message::from_bytes(&whole).ok()
}

/// Adds the field's options, each to the earlier parts of its code.
fn gather(mut field: &[u8], options: &mut Vec<(u8, Vec<u8>)>) {
    loop {
        field = match field {
            [PAD, rest @ ..] => rest,
            [code, length, rest @ ..] if *code != END => {
                let Some((value, rest)) = rest.split_at_checked((*length).into()) else { return };
                match options.iter_mut().find(|(other, _)| other == code) {
                    Some((_, earlier)) => earlier.extend(value),
                    None => options.push((*code, value.into())),
                }
                rest
            }
            _ => return,
        };
    }
}

#[cfg(test)]
mod tests {
    use dhcproto::v4::{DhcpOption, OptionCode};
    use proptest::prelude::*;

    use super::*;
    use crate::arbitrary::{noise, seeded};

    fn message(options: &[u8], file: &[u8], server_name: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; OPTIONS];
        bytes[OPTIONS - 4..].copy_from_slice(&[99, 130, 83, 99]);
        bytes[FILE_NAME][..file.len()].copy_from_slice(file);
        bytes[SERVER_NAME][..server_name.len()].copy_from_slice(server_name);
        [&bytes, options].concat()
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn an_option_is_read_wherever_its_parts_are(first in 0..=12_usize, second in 0..=12_usize) {
            let routers: Vec<u8> = (1..=12).collect();
            let part = |range: Range<usize>| [&[3, range.len() as u8], &routers[range], &[PAD]].concat();
            let [first, second] = [first.min(second), first.max(second)];
            let options = [part(0..first), vec![OVERLOAD, 1, 3, END]].concat();
            let read = decode(&message(&options, &part(first..second), &part(second..12))).unwrap();
            let expected = DhcpOption::Router([[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]].map(Into::into).into());
            prop_assert_eq!(read.opts().get(OptionCode::Router), Some(&expected));
        }

        #[test]
        fn names_are_no_options_unless_the_message_says_so(file in noise(100), server_name in noise(60)) {
            let read = decode(&message(&[51, 4, 0, 0, 0, 9, END], &file, &server_name)).unwrap();
            prop_assert_eq!(read.opts().iter().count(), 1);
            decode(&message(&[OVERLOAD, 1, 3], &file, &server_name));
        }
    }
}
