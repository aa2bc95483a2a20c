// Package gateway connects to rabbitgate and explains its failures.
package gateway

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
)

// Connect makes a mutual TLS client from the RABBITGATE_* variables.
func Connect() (*grpc.ClientConn, error) {
	identity, err := tls.LoadX509KeyPair(os.Getenv("RABBITGATE_CERT"), os.Getenv("RABBITGATE_KEY"))
	if err != nil {
		return nil, fmt.Errorf("RABBITGATE_CERT and RABBITGATE_KEY: %w", err)
	}
	ca, err := os.ReadFile(os.Getenv("RABBITGATE_CA"))
	if err != nil {
		return nil, fmt.Errorf("RABBITGATE_CA: %w", err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(ca) {
		return nil, errors.New("RABBITGATE_CA holds no certificate")
	}
	config := &tls.Config{Certificates: []tls.Certificate{identity}, RootCAs: roots}
	address := cmp.Or(os.Getenv("RABBITGATE_ADDRESS"), "localhost:50051")
	return grpc.NewClient(address, grpc.WithTransportCredentials(credentials.NewTLS(config)))
}

// Describe puts the gateway's reason, such as UNROUTABLE, before the message of a failed call.
func Describe(err error) string {
	failure := status.Convert(err)
	for _, detail := range failure.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info.GetReason() + ": " + failure.Message()
		}
	}
	return err.Error()
}
