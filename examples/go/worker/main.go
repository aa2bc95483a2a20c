// Worker does the jobs in a queue until SIGTERM, or until it has done COUNT of them.
package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"os"
	"os/signal"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spf13/pflag"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example/gateway"
	pb "example/gen/rabbitgate/v1"
)

const callTimeout = 10 * time.Second

type worker struct {
	client pb.ConsumerServiceClient
	queue  string
	quiet  bool
	left   int
	stop   context.CancelFunc
}

// work is the job. A "slow" body takes two seconds, and a "flaky" one fails its first attempt.
func (w *worker) work(delivery *pb.Delivery) error {
	body := delivery.GetMessage().GetData()
	switch {
	case delivery.GetFailure() != nil:
		return errors.New(delivery.GetFailure().GetMessage())
	case bytes.HasPrefix(body, []byte("flaky")) && delivery.GetAttempt() == 1:
		return errors.New("flaky job")
	case bytes.HasPrefix(body, []byte("slow")):
		log.Print("starting a slow job")
		time.Sleep(2 * time.Second)
	}
	if !w.quiet {
		fmt.Printf("%s\n", body)
	}
	return nil
}

func (w *worker) handle(deliveries []*pb.Delivery) error {
	var done, failed []string
	for _, delivery := range deliveries {
		if err := w.work(delivery); err != nil {
			log.Printf("attempt %d failed: %v", delivery.GetAttempt(), err)
			failed = append(failed, delivery.GetAckId())
		} else {
			done = append(done, delivery.GetAckId())
		}
	}
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	if len(done) > 0 {
		if _, err := w.client.Ack(ctx, &pb.AckRequest{AckIds: done}); err != nil {
			return err
		}
	}
	if w.left -= len(done); w.left <= 0 {
		w.stop()
	}
	if len(failed) > 0 {
		_, err := w.client.Nack(ctx, &pb.NackRequest{AckIds: failed, Action: pb.NackAction_NACK_ACTION_RETRY})
		return err
	}
	return nil
}

// drain asks the gateway to end the stream once what it has sent is settled.
func (w *worker) drain(consumerID string, abandon context.CancelFunc) {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	if _, err := w.client.Drain(ctx, &pb.DrainRequest{ConsumerId: consumerID}); err != nil {
		abandon()
	}
}

// consume runs one stream. Whatever is unsettled when it returns goes back to the queue.
func (w *worker) consume(stopping context.Context) error {
	ctx, abandon := context.WithCancel(context.Background())
	defer abandon()
	stream, err := w.client.Consume(ctx, &pb.ConsumeRequest{
		Source:  &pb.ConsumeRequest_Queue{Queue: w.queue},
		Options: &pb.ConsumeOptions{Prefetch: 256},
	})
	if err != nil {
		return err
	}
	ready, err := stream.Recv()
	if err != nil {
		return err
	}
	log.Print("consuming ", w.queue)
	// The consumer id can change after a broker outage, so the latest notice has the one to use.
	var latest atomic.Pointer[pb.Notice]
	latest.Store(ready.GetNotice())
	forget := context.AfterFunc(stopping, func() { w.drain(latest.Load().GetConsumerId(), abandon) })
	defer forget()

	for response := ready; err == nil; response, err = stream.Recv() {
		if notice := response.GetNotice(); notice != nil {
			latest.Store(notice)
		}
		if err := w.handle(response.GetDeliveries()); err != nil {
			return err
		}
	}
	if err == io.EOF {
		return nil
	}
	return err
}

func (w *worker) run(stopping context.Context) error {
	for stopping.Err() == nil {
		switch err := w.consume(stopping); status.Code(err) {
		case codes.OK:
		case codes.InvalidArgument, codes.NotFound, codes.PermissionDenied:
			return err
		default:
			log.Print("stream lost: ", gateway.Describe(err))
			time.Sleep(time.Second)
		}
	}
	return nil
}

func main() {
	log.SetFlags(0)
	quiet := pflag.Bool("quiet", false, "do not print the bodies")
	pflag.Parse()
	count, err := math.MaxInt, error(nil)
	if pflag.NArg() > 1 {
		count, err = strconv.Atoi(pflag.Arg(1))
	}
	if pflag.NArg() == 0 || err != nil {
		log.Fatal("usage: worker QUEUE [COUNT] [--quiet]")
	}
	conn, err := gateway.Connect()
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	stopping, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, os.Interrupt)
	defer stop()
	w := worker{client: pb.NewConsumerServiceClient(conn), queue: pflag.Arg(0), quiet: *quiet, left: count, stop: stop}
	if err := w.run(stopping); err != nil {
		log.Fatal(gateway.Describe(err))
	}
}
