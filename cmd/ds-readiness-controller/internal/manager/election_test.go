package manager

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"k8s.io/client-go/tools/leaderelection/resourcelock"
)

type willingLock struct{ resourcelock.Interface }

func (willingLock) Identity() string                                                { return "us" }
func (willingLock) Update(context.Context, resourcelock.LeaderElectionRecord) error { return nil }

type accepting struct{}

func (accepting) RoundTrip(*http.Request) (*http.Response, error) { return nil, nil }

func TestWritesStopBeforeTheLeaseCanPass(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		lock := &fencingLock{Interface: willingLock{}, fence: &fence{}}
		hold := func(holder string) {
			if err := lock.Update(t.Context(), resourcelock.LeaderElectionRecord{HolderIdentity: holder}); err != nil {
				t.Fatal(err)
			}
		}
		expect := func(when, method string, fenced bool) {
			if _, err := lock.fence.wrap(accepting{}).RoundTrip(httptest.NewRequest(method, "/", nil)); errors.Is(err, errFenced) != fenced {
				t.Errorf("%s, %s gave %v", when, method, err)
			}
		}
		hold("us")
		expect("just renewed", http.MethodDelete, false)
		time.Sleep(leaseDuration - time.Second)
		expect("frozen", http.MethodDelete, true)
		expect("frozen", http.MethodGet, false)
		hold("us")
		expect("renewed again", http.MethodPatch, false)
		hold("")
		expect("given up", http.MethodPatch, true)
	})
}
