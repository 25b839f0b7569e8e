// Example is an HTTP service that batches concurrent requests through one layer. It sends requests
// to itself, and checks that each reply has the bits of that request run alone.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"math/rand"
	"net/http"
	"os"
	"os/signal"
	"time"

	"moekern"
)

const requests = 4 * batchRequests

// The default client would heed a proxy.
var client = http.Client{Transport: &http.Transport{DisableKeepAlives: true}, Timeout: 2 * time.Minute}

func expect(url string, tokens, alone []byte) error {
	response, err := client.Post(url, "application/octet-stream", bytes.NewReader(tokens))
	if err != nil {
		return err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	switch {
	case err != nil:
		return err
	case response.StatusCode != http.StatusOK:
		return fmt.Errorf("%s: %s", response.Status, reply)
	case !bytes.Equal(reply, alone):
		return errors.New("a reply differs from its request run alone")
	}
	return nil
}

// demonstrate returns the number of batches that the requests went in.
func demonstrate(m *model) (int, error) {
	random := rand.New(rand.NewSource(2))
	var sent, alone [requests][]byte
	for i := range requests {
		sent[i] = normal(random, (1+i%requestTokens)*hidden, 1)
		alone[i] = bytes.Clone(sent[i])
		if err := m.run(alone[i], moekern.Stream{}); err != nil {
			return 0, err
		}
		if bytes.Equal(alone[i], sent[i]) || i > 0 && bytes.Equal(alone[i][:rowBytes], alone[i-1][:rowBytes]) {
			return 0, errors.New("the layer's output is its input, or does not depend on it")
		}
	}
	s := service{model: m, wait: time.Minute} // so that every batch fills
	err := s.serve(func(url string) (err error) {
		verdicts := make(chan error)
		for i := range requests {
			go func() { verdicts <- expect(url, sent[i], alone[i]) }()
		}
		for range requests {
			err = errors.Join(err, <-verdicts)
		}
		return err
	})
	return s.batches, err
}

func untilInterrupted(url string) error {
	interrupted, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	fmt.Printf("POST 1 to %d rows of %d bf16 values to %s\n", requestTokens, hidden, url)
	<-interrupted.Done()
	return nil
}

func run(backend moekern.Backend, serve bool) (err error) {
	var m model
	defer func() { err = errors.Join(err, m.Close()) }()
	if err := m.open(backend, batchRequests*requestTokens); err != nil {
		return err
	}
	info, err := m.ctx.Describe()
	if err != nil {
		return err
	}
	fmt.Printf("%s, with %s kernels\n", info.Name, info.Kernels)
	if serve {
		s := service{model: &m, wait: 2 * time.Millisecond}
		return s.serve(untilInterrupted)
	}
	batches, err := demonstrate(&m)
	if err == nil {
		fmt.Printf("%d requests in %d batches: each reply has the bits of its request run alone\n", requests, batches)
	}
	return err
}

func main() {
	log.SetFlags(0)
	cpu := flag.Bool("cpu", false, "run on the CPU even if there is a GPU")
	serve := flag.Bool("serve", false, "serve until interrupted, in place of the demonstration")
	flag.Parse()
	backend := moekern.BackendAuto
	if *cpu {
		backend = moekern.BackendCPU
	}
	if err := run(backend, *serve); err != nil {
		log.Fatal(err)
	}
}
