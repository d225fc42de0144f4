//! Which bricks get the replicas that a table lacks.

use std::cmp::Reverse;

use super::Ticket;
use crate::identity::BrickId;

/// A brick, and the segments that it can still lend.
pub(super) type Offer = (BrickId, usize);

#[derive(Clone)]
struct Account {
    brick: BrickId,
    free: usize,
    held: usize,
    places: Vec<usize>,
}

/// For each offer, those of the ascending `needs` that it meets. Each is the index of a segment that
/// wants one more replica. The bricks take turns, unless going to the emptiest first finds room for more.
pub(super) fn place(ticket: &Ticket, needs: &[usize], offers: &[Offer]) -> Vec<Vec<usize>> {
    let in_turn = place_by(ticket, needs, offers, |account| account.held);
    let emptiest_first = place_by(ticket, needs, offers, |account| Reverse(account.free));
    let count = |places: &[Vec<usize>]| places.iter().map(Vec::len).sum::<usize>();
    if count(&emptiest_first) > count(&in_turn) { emptiest_first } else { in_turn }
}

fn place_by<K: Ord>(
    ticket: &Ticket,
    needs: &[usize],
    offers: &[Offer],
    rank: fn(&Account) -> K,
) -> Vec<Vec<usize>> {
    let open = |&(brick, free): &Offer| Account {
        brick,
        free,
        held: ticket.held_by(brick).count(),
        places: Vec::new(),
    };
    let mut accounts: Vec<_> = offers.iter().map(open).collect();
    for &index in needs {
        let eligible = accounts.iter_mut().filter(|account| {
            let has_one =
                ticket.segments[index].iter().any(|replica| replica.brick == account.brick);
            account.free > 0 && !has_one && account.places.last() != Some(&index)
        });
        if let Some(account) = eligible.min_by_key(|account| rank(account)) {
            (account.free, account.held) = (account.free - 1, account.held + 1);
            account.places.push(index);
        }
    }
    accounts.into_iter().map(|account| account.places).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LeaseId;

    fn places(segments: usize, replicas: usize, free: &[usize]) -> Vec<Vec<usize>> {
        let offers: Vec<_> = (0..).map(BrickId).zip(free.iter().copied()).collect();
        let ticket = Ticket::new(LeaseId(0), &[], replicas, segments);
        place(&ticket, &ticket.lacking(), &offers)
    }

    #[test]
    fn segments_go_to_the_bricks_in_turn_while_they_have_room() {
        assert_eq!(places(6, 1, &[9, 1, 0, 9]), [&[0, 3, 5][..], &[1], &[], &[2, 4]]);
        assert_eq!(places(4, 1, &[1, 2]), [&[0][..], &[1, 2]]);
    }

    #[test]
    fn replicas_are_on_different_bricks_and_find_room_wherever_there_is_any() {
        assert_eq!(places(3, 2, &[9, 9, 9]), [[0, 1], [0, 2], [1, 2]]);
        assert_eq!(places(4, 2, &[2, 2, 4])[2], [0, 1, 2, 3]);
        assert_eq!(places(2, 2, &[9, 0]), [&[0, 1][..], &[]]);
    }
}
