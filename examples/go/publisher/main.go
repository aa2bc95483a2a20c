// Publisher sends each body to a queue, or many messages through one stream.
package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"slices"
	"time"

	"github.com/spf13/pflag"

	"example/gateway"
	pb "example/gen/rabbitgate/v1"
)

func request(queue string, body []byte) *pb.PublishRequest {
	return &pb.PublishRequest{RoutingKey: queue, Message: &pb.AmqpMessage{Body: &pb.AmqpMessage_Data{Data: body}}}
}

func publishEach(client pb.PublisherServiceClient, queue string, bodies []string) error {
	for _, body := range bodies {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		response, err := client.Publish(ctx, request(queue, []byte(body)))
		cancel()
		if err != nil {
			return err
		}
		fmt.Println(response.GetMessageId())
	}
	return nil
}

func publishStream(client pb.PublisherServiceClient, queue string, count, size int) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	stream, err := client.PublishStream(ctx)
	if err != nil {
		return err
	}
	batchSize := min(100, 1+(1<<20)/max(size, 1)) // about 1 MiB at most
	batch := slices.Repeat([]*pb.PublishRequest{request(queue, bytes.Repeat([]byte("x"), size))}, batchSize)
	go func() {
		defer stream.CloseSend()
		for left := count; left > 0; left -= batchSize {
			if stream.Send(&pb.PublishStreamRequest{Requests: batch[:min(left, batchSize)]}) != nil {
				return // Recv has the cause
			}
		}
	}()

	for confirmed := 0; ; {
		response, err := stream.Recv()
		if err == io.EOF {
			fmt.Println(confirmed, "confirmed")
			return nil
		}
		if err != nil {
			return err
		}
		for _, result := range response.GetResults() {
			if failure := result.GetFailure(); failure != nil {
				return fmt.Errorf("%s: %s", failure.GetReason(), failure.GetMessage())
			}
			confirmed++
		}
	}
}

func main() {
	log.SetFlags(0)
	count := pflag.Int("count", 0, "stream this many messages")
	size := pflag.Int("size", 1024, "bytes in each streamed message")
	pflag.Parse()
	if pflag.NArg() == 0 {
		log.Fatal("usage: publisher QUEUE (BODY... | --count N [--size BYTES])")
	}
	conn, err := gateway.Connect()
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	client := pb.NewPublisherServiceClient(conn)
	if *count > 0 {
		err = publishStream(client, pflag.Arg(0), *count, *size)
	} else {
		err = publishEach(client, pflag.Arg(0), pflag.Args()[1:])
	}
	if err != nil {
		log.Fatal(gateway.Describe(err))
	}
}
