use super::*;
use std::sync::{Arc, mpsc};
use std::{mem::MaybeUninit, slice, thread, time::Duration};

/// An all-to-all for each rank, between threads.
fn channels(ranks: usize) -> Vec<AllToAll> {
    let mut outboxes = vec![Vec::new(); ranks];
    let mut inbox = |from: usize| {
        let (sender, receiver) = mpsc::channel::<Vec<MaybeUninit<u8>>>();
        outboxes[from].push(sender);
        receiver
    };
    let inboxes: Vec<Vec<_>> = (0..ranks)
        .map(|_| (0..ranks).map(&mut inbox).collect())
        .collect();
    let join = |(outbox, inbox): (Vec<mpsc::Sender<_>>, Vec<mpsc::Receiver<Vec<_>>>)| -> AllToAll {
        // SAFETY: the library describes host memory, with an entry for each rank.
        Box::new(move |transfer| unsafe {
            for (rank, peer) in outbox.iter().enumerate() {
                let start = transfer.send.byte_add(*transfer.send_offsets.add(rank));
                let bytes = slice::from_raw_parts(start.cast(), *transfer.send_bytes.add(rank));
                peer.send(bytes.to_vec()).unwrap();
            }
            for (rank, peer) in inbox.iter().enumerate() {
                let timeout = Duration::from_millis(transfer.timeout_ms as u64);
                let start = transfer
                    .receive
                    .byte_add(*transfer.receive_offsets.add(rank));
                slice::from_raw_parts_mut(start.cast(), *transfer.receive_bytes.add(rank))
                    .copy_from_slice(&peer.recv_timeout(timeout).unwrap());
            }
            0
        })
    };
    outboxes.into_iter().zip(inboxes).map(join).collect()
}

fn team(callbacks: Vec<AllToAll>) -> Result<Vec<(Context, Exchange)>> {
    let (ranks, dtype) = (callbacks.len(), Some(F32));
    let (mut team, mut cards) = (Vec::new(), Vec::new());
    for (rank, callback) in callbacks.into_iter().enumerate() {
        let options = ExchangeOptions {
            rank,
            ranks,
            experts: E,
            top_k: K,
            hidden: H,
            capacity: T,
            dtype,
            ..default()
        };
        let context = cpu();
        // SAFETY: the callbacks deliver or fail.
        let (exchange, card) =
            unsafe { Exchange::new(&context, options, Transport::Callback(callback)) }?;
        team.push((context, exchange));
        cards.push(card);
    }
    let mut all: Vec<_> = team.iter_mut().map(|(_, exchange)| exchange).collect();
    // SAFETY: they are this team's cards.
    unsafe { Exchange::connect(&mut all, &cards) }?;
    Ok(team)
}

fn sum(exchange: &mut Exchange, counts: [i32; 2]) -> Result<[i32; 2]> {
    let mut total = [0; 2];
    let args = SumArgs {
        input: Tensor::new(&counts, I32, &[2])?,
        output: TensorMut::new(&mut total, I32, &[2])?,
    };
    exchange.sum(args, Stream::BLOCKING)?;
    Ok(total)
}

#[test]
fn two_ranks_run_a_layer_and_sum_their_counts() -> Result<()> {
    let model = &Model::new();
    let run = |rank: usize, context: Context, mut exchange: Exchange| -> Result<()> {
        let banks = vec![model.bank(rank * E / 2..(rank + 1) * E / 2)?];
        let layer = Layer::new(
            &context,
            LayerOptions {
                banks,
                ranks: 2,
                ..default()
            },
        )?;
        let limits = BatchLimits {
            tokens: T,
            top_k: K,
            exchange: Some(&exchange),
        };
        let mut workspace = Workspace::new(&context, layer.scratch_size(limits)?)?;
        let mut y = [0.0; T * H];
        let args = LayerArgs {
            exchange: Some(&mut exchange),
            ..model.args(&mut y)?
        };
        layer.run(&mut workspace, args, Stream::BLOCKING)?;
        model.assert_gives(&y);
        assert_eq!(sum(&mut exchange, [rank as i32, 5])?, [1, 10]);
        Ok(())
    };
    let team = team(channels(2))?;
    thread::scope(|scope| {
        for (rank, (context, exchange)) in team.into_iter().enumerate() {
            scope.spawn(move || run(rank, context, exchange).unwrap());
        }
    });
    Ok(())
}

#[test]
fn rows_go_out_and_come_back() -> Result<()> {
    let (_, mut exchange) = team(channels(1))?.remove(0);
    let (model, mut y) = (Model::new(), [0.0; T * H]);
    let LayerArgs {
        input,
        output,
        ids,
        weights,
        ..
    } = model.args(&mut y)?;
    let (mut rows, mut their_ids, mut their_weights, mut counts) =
        (vec![0f32; T * H], [0i32; T * K], [0f32; T * K], [0i32]);
    let args = DispatchArgs {
        input,
        ids,
        weights,
        received: TensorMut::new(&mut rows, F32, &[T, H])?,
        received_ids: TensorMut::new(&mut their_ids, I32, &[T, K])?,
        received_weights: TensorMut::new(&mut their_weights, F32, &[T, K])?,
        received_counts: TensorMut::new(&mut counts, I32, &[1])?,
        ..default()
    };
    exchange.dispatch(args, Stream::BLOCKING)?;
    assert_eq!((&rows, their_ids, counts), (&model.x, IDS, [T as i32]));
    let input = Tensor::new(&[4f32; T * K * H], F32, &[T * K, H])?;
    exchange.combine(
        CombineArgs {
            input,
            weights,
            output,
            ..default()
        },
        Stream::BLOCKING,
    )?;
    assert_eq!(y, [4.0; T * H]);
    Ok(())
}

#[test]
fn a_panicking_callback_fails_the_exchange_and_is_freed_with_it() -> Result<()> {
    let witness = Arc::new(());
    let held = witness.clone();
    let failing: AllToAll = Box::new(move |_| panic!("the network is down: {held:?}"));
    let (_, mut exchange) = team(vec![failing])?.remove(0);
    assert_eq!(
        sum(&mut exchange, [1, 2]).unwrap_err().status,
        Status::PeerFailed
    );
    assert_eq!(exchange.status().unwrap_err().status, Status::PeerFailed);
    drop(exchange);
    assert_eq!(Arc::strong_count(&witness), 1);
    Ok(())
}
