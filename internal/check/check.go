// Package check asks the checks of rollout.checks: a Prometheus server, or any HTTP server.
package check

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"

	_ "golang.org/x/crypto/x509roots/fallback" // the image has no CA certificates

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/placeholder"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/daemon/plan"
)

// largestReply bounds the memory that one reply can take.
const largestReply = 4 << 20

// Checker sends credentials only to its endpoints. Any other address is asked without them.
type Checker struct{ Endpoints Endpoints }

// failure is a check's own verdict against the release. Any other error is no answer.
type failure string

func (f failure) Error() string { return string(f) }

// Ask asks a check once.
func (c Checker) Ask(ctx context.Context, check config.Check, subject placeholder.Subject) (result plan.Result, message string) {
	ctx, cancel := context.WithTimeout(ctx, check.Timeout.Duration)
	defer cancel()
	var err error
	if check.HTTP.URL != "" {
		err = c.askHTTP(ctx, check.HTTP, subject)
	} else {
		err = c.askPrometheus(ctx, check.Prometheus, subject)
	}
	_, failed := errors.AsType[failure](err)
	_, tooLarge := errors.AsType[*http.MaxBytesError](err)
	connection, inConnection := errors.AsType[*net.OpError](err)
	switch request, inRequest := errors.AsType[*url.Error](err); {
	case err == nil:
		return plan.Pass, ""
	case failed:
		return plan.Fail, err.Error()
	case ctx.Err() != nil:
		return plan.NoAnswer, fmt.Sprintf("no reply within %s", check.Timeout.Duration)
	case tooLarge:
		return plan.NoAnswer, fmt.Sprintf("the reply is larger than %d MiB; put count() around a query that returns many series", largestReply>>20)
	// Our own port is left out, or each try would give another message to store.
	case inConnection && connection.Source != nil:
		return plan.NoAnswer, fmt.Sprintf("%s %s: %v", connection.Op, connection.Addr, connection.Err)
	// The URL is left out, as it may have thousands of nodes in it.
	case inRequest:
		return plan.NoAnswer, request.Err.Error()
	default:
		return plan.NoAnswer, err.Error()
	}
}

// connect fills in a check's URL, and returns a client for requests under it.
func (c Checker) connect(address string, subject placeholder.Subject) (*url.URL, *http.Client, error) {
	target, mistake := subject.URL(address)
	if mistake != nil {
		return nil, nil, mistake
	}
	transport, err := c.Endpoints.transportFor(target)
	return target, &http.Client{
		Transport: limited{transport},
		CheckRedirect: func(*http.Request, []*http.Request) error {
			return errors.New("the server redirects, which a check does not follow; write the final URL")
		},
	}, err
}

// limited makes reading a reply fail beyond largestReply.
type limited struct{ http.RoundTripper }

func (l limited) RoundTrip(request *http.Request) (*http.Response, error) {
	reply, err := l.RoundTripper.RoundTrip(request)
	if err == nil {
		reply.Body = http.MaxBytesReader(nil, reply.Body, largestReply)
	}
	return reply, err
}
